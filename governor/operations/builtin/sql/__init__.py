"""`sql_query`."""
