"""Parts that do not depend on the kind of tensor core."""
