"""The `landlock` level, for hosts that refuse namespaces: each cell is a thread of the keeper.

Landlock holds the file rules. What it cannot express, the seccomp filter refers to the keeper, which does
the work itself on its own copy of the arguments. Where the keeper lets a call with a pointer go on, it has
decided nothing: Landlock then judges the call alone.
"""
