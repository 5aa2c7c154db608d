"""Programs in the words of oneDNN's verbose log. It is imported only once the log is on."""
