"""`workbench report`: one page over a folder of runs, with each table and figure exported."""
