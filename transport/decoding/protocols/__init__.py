"""Standard protocols: NMEA 0183, DSMR P1, VE.Direct and Sparkplug B. Each is imported on first use."""
