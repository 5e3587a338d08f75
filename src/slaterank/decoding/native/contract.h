/* All that Python and the compiled module exchange. library.py reads this very file, and fills each structure by its
 * fields' names. So it holds plain declarations only, and every constant of the network or the search is a field. */

enum { UNSUPPORTED, AVX2, VNNI };
enum { SLOTS, AT_LEAST, AT_MOST };       /* the forms of rule that page.c knows */
enum { DONE, NO_MEMORY, UNKNOWN_FORM };  /* what a call gives */
enum { PANEL = 16, SPAN = 32, DEPTH = 8 }; /* how the weights of a `Linear` are laid out; see linear.c */

typedef struct {
    int64_t kernel, inputs, outputs;
    const int8_t *weights;             /* padded, and in panels */
    const float *scales, *sums, *bias; /* per output; `sums` is of the dequantised weights */
} Linear;

typedef struct {
    const float *weight, *bias;
    float epsilon;
} Norm;

typedef struct {
    Norm attention_norm, feed_norm;
    Linear gate, qkv, out, feed_in, feed_out; /* without gates, `gate` has no outputs */
    int64_t farthest;
    float own_share;            /* of a candidate's own value, that its attention to itself passes on */
    const float *distance_bias; /* [farthest + 1][heads] */
} Layer;

typedef struct {
    int64_t keys, numbers, vector_count, decay_count, unit_count;
    const int64_t *vector_sizes;
    const float *decays, *pair_weight, *pair_bias; /* the weight is [keys + vectors + numbers][units] */
    Linear out;
} Relations;

typedef struct {
    int64_t width, heads, hidden, layer_count, targets, residual, pair_width;
    int64_t gate_x, gate_q, gate_k, gate_out; /* each gate's place among the gate layer's outputs, or -1 */
    const Relations *relations;               /* or NULL */
    const Layer *layers;
    Norm norm;
    const float *head_weight, *head_bias;
} Decoder;

/* These two are the item tower's part of `ItemStates`, and `KVCache`. */
typedef struct {
    float *vector, *pair_features, *pointwise;
} States;

typedef struct {
    float *keys, *values, *pair_features;
} Cache;

typedef struct {
    int64_t form, amount, span; /* `at_least` and `top`, or `at_most` and `within` */
    int64_t key_width, key_count;
    const int64_t *keys;     /* [candidates][key_width]; 0 is none */
    const int64_t *per_slot; /* whether the slot is reserved, or how many later ones may still take a member */
} Rule;

typedef struct {
    int64_t size;
    const float *logits; /* [reach][size][size][targets] */
} PairTable;

/* What is the same for all of a model's pages. */
typedef struct {
    double tie, logit_clip, lasting_share, decay, headroom;
    int64_t favourites, bias_slots, examined_slots, reach, table_count, repeat_count;
    const double *position_logits, *examination;
    const int64_t *parents; /* below 0 for a target that has none */
    const PairTable *tables;
    const float *repeats; /* [repeat_count][2 ** reach][targets] */
} Scorer;

typedef struct {
    int64_t candidates, size, shortlist, depth, rule_count, has_pins;
    const double *value_weights;
    const int64_t *categories, *pins, *is_pinned; /* a slot's pin is below 0 if it has none */
    const Rule *rules;
    int64_t *placed; /* these three are the result, per slot */
    float *logits;
    double *severity;
} Page;

int best_kernel(void);

/* One linear layer alone, for any number of rows. */
int apply_linear(const Linear *layer, const float *x, int64_t count, float *y);

/* `Network.step` for `rows` [paths][count]. The cache is [paths][placed]. */
int score_paths(const Decoder *d, const States *states, const int64_t *rows, int64_t paths, int64_t count,
                const Cache *cache, int64_t placed, float *logits, const Cache *entries);

/* The greedy search for one page, whose candidates are the rows of `states`. */
int fill_page(const Decoder *d, const Scorer *scorer, const States *states, const Page *page);
