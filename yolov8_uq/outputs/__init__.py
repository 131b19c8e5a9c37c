"""What people look at or import: pictures, detection files and the report."""
