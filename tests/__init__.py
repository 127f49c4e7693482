import jax

# Here, because it must come before anything looks at the devices.
jax.config.update("jax_num_cpu_devices", 4)
