"""Running an application again on the results that a run recorded."""
