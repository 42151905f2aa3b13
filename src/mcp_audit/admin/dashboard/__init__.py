"""The dashboard: the HTML report's page with live updates and controls that inject faults."""
