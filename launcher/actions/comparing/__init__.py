"""`compare`: runs or a sweep as a table, with means over seeds, intervals and plots."""
