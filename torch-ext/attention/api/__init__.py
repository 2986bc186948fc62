"""The public functions. They check Python types, cast as autocast asks, and build a call."""
