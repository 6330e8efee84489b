from hybrid.serve.schema import Body
from hybrid.serve.schema import ReplyBody as Reply

__all__ = ["Body", "Reply"]
