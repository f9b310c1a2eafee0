"""The measures: one file a family. `evaluate` runs any of them on any form."""
