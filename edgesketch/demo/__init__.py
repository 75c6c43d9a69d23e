"""The demo: a broker, a collector, agent processes and simulated machines, all on the local host."""
