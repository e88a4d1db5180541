"""The torch.compile backend. Importing a module of this package imports torch.

torch traces a model into functional ATen graphs (`backend`). Each is cut into segments that opweld
runs and the ops between them that it lacks (`split`). A segment is translated op by op (`importer`
and the lowerings), and run on the tensors' own memory (`segment`, `weights`, `threads`), as a
program that is compiled or found in the disk cache (`programs`).
"""
