from hybrid.serve.protocols.openai import OpenAIError

__all__ = ["OpenAIError"]
