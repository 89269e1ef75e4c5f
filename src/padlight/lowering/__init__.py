"""Running torch calls on fixed capacities while Python sees real sizes. Each call has a rule, or is refused."""
