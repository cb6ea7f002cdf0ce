"""Plans as DataFrames, text, HTML, plots and spreadsheets."""
