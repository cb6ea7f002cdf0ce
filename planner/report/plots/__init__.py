"""One plot in each file. Only this package and the page import matplotlib."""
