"""The network: plain PyTorch modules, with no I/O and no training.

Axes: R rows (items, of any pages), P pages, S slots of a page, C candidates for one slot, T slots already placed,
G tokens of an item, D width, H heads, L targets (one per label, or per grade of a graded label).
"""

from slaterank.nn.attention import SelfGatedAttention
from slaterank.nn.decoder import PageDecoder
from slaterank.nn.tokenizer import GroupEnergyNorm, GroupTokenizer

__all__ = ["GroupEnergyNorm", "GroupTokenizer", "PageDecoder", "SelfGatedAttention"]
