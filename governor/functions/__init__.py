"""`gov.function`: plain functions as governed tools, in any framework or none."""
