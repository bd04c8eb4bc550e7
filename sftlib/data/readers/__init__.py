"""From files and data sets to rows: one reader for each container."""
