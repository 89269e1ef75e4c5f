"""The strategies that replay a traced step, and the IPU accelerator."""
