"""Device selection and speed transforms. No other package uses private torch APIs."""
