"""What weightcast knows of each kind of model. contributing/families.md tells how to add one."""
