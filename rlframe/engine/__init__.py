"""The fast engine: it traces functions in plain torch, and runs them as compiled code. It knows no algorithm.

| File | Job |
|---|---|
| `compiled` | chooses between a function's traces and torch, and checks new code against autograd |
| `trace` | one dry run: `recorder` and `gradients` follow tensors, `reads`, `slots` and `symbols` the rest |
| `graph`, `operations`, `optimizers` | the primitives, and torch's operations and steps written in them |
| `lower`, `steps` | fusing the graph into steps, each with a kernel |
| `kernels`, `elementwise`, `ir` | the kernels' code |
| `program`, `threads`, `cache`, `guard` | memory, threads, machine code, and the test before each call |
"""
