"""From heights to tonnes of carbon: allometries, calibration, totals by zone, change and the report."""
