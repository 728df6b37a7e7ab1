"""Times cavetrio beside its peers. Run it with scripts/bench."""
