from ..linux.pathnames import is_beneath, lineage, nearest

__all__ = ["is_beneath", "lineage", "nearest"]
