"""The secret that the gateway signs webhooks with, and that the `receiver` fixture checks."""

import base64

SECRET = base64.b64encode(b"k" * 32).decode()
