"""The "gradwire" backend of torch.distributed.

A process group is one customer of a job, and each of its calls is a collective of the core. Calls that share memory
take effect in the order in which they were made.

"gradwire" alone makes a ProcessGroup, which torch calls with no dispatcher in between. Beside another backend it is a
Backend inside torch's own group, and passes each call on to such a ProcessGroup.
"""
