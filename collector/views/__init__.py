"""Response models, built for each request from the store and a cached `FleetAnalysis`."""
