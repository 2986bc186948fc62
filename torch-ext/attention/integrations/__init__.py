"""Our attention inside other libraries' models."""
