"""Input: reads and decodes sources, and maps their devices to machines. It returns batches."""
