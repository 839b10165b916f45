"""Three replicas and many users, through random faults. Run it with `make soak`."""
