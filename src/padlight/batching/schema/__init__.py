"""What fields a dataset has, and which axis each lies along."""
