"""What tells one file from another, wherever it is moved. It needs no Linux."""

Identity = tuple[int, int, int]  # device, inode and time of birth
