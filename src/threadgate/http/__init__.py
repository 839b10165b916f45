"""What all routes share: guards, request bodies, responses and middleware. It imports no feature."""
