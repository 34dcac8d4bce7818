"""The text side at run time: finding an image's words with a frozen retriever, and embedding prompts quickly."""

from .encoder import KEPT_BYTES, TextEncoder, sixteen_bits
from .prompts import Prompts
from .retriever import Retriever, Vocabulary
from .words import Words

__all__ = ["KEPT_BYTES", "Prompts", "Retriever", "TextEncoder", "Vocabulary", "Words", "sixteen_bits"]
