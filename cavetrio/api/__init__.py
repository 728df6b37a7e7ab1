"""What a host holds: the sandbox, sessions and streams, under trio, asyncio or no loop at all."""
