"""What each release stored. `python -m tests.released` adds this version's folder; never change an older one."""
