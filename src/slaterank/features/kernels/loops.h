/* What module.c hands to the kernels in loops.c. */
#include <stdint.h>

/* A contiguous NumPy array. One with a single axis has one column. */
typedef struct {
    void *data;
    int64_t rows, columns;
} Array;

/* Its arguments are those of its namesake in reference.py, and then the result. 0 if memory ran out. */
typedef int Kernel(const Array *arguments);

Kernel find, interpolate, add_row_hashes, to_float16;
Kernel page_ranks, shared_share, mean_cosine, history_overlap, history_cosines;
