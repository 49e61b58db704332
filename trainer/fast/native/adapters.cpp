// A LoRA layer's update and its gradients. Its products are too narrow for a library to do well, and each
// would read the same tokens from memory again.
#include <type_traits>

#include "products.h"

constexpr Int TOKENS = 32;  // at a time

struct Sizes {
    Int tokens, inputs, outputs, rank;
};

template <class T>
struct Adapter {
    static constexpr Int PER_WORD = Operand<T>::PER_WORD;
    const Sizes sizes;
    const Int rank = round_up(sizes.rank, LANES);
    Matrix<T> down{rank, sizes.inputs}, up{sizes.outputs, rank};

    Adapter(Sizes sizes, const float* down_weights, const float* up_weights) : sizes(sizes) {
        down.gather(rank, sizes.rank, sizes.inputs,
                    [&](Int row) { return down_weights + row * sizes.inputs; });
        up.gather(sizes.outputs, sizes.outputs, sizes.rank,
                  [&](Int row) { return up_weights + row * sizes.rank; });
    }

    // Some tokens as a left operand: where they lie, unless they must be widened into `spare` first.
    static Left rows(const T* tokens, Int width, Matrix<T>& spare) {
        if (std::is_same_v<T, typename Operand<T>::Value>) return {(const float*)tokens, width / PER_WORD, 1};
        take(tokens, width, spare);
        return {spare.along, spare.row_words, 1};
    }

    static void take(const T* tokens, Int width, Matrix<T>& matrix) {
        matrix.gather(TOKENS, TOKENS, matrix.width, [&](Int row) { return tokens + row * width; });
    }

    // narrow = scale * wide x weights
    void narrow_down(T* narrow, Left wide, const float* weights, Int width, float scale) const {
        in_tiles<T, 8, 1>({Term{wide, weights, width / PER_WORD}}, 0, TOKENS, rank,
                          [&](Int row, Int column, Floats product) {
                              store(narrow + row * NARROW + column, product * scale);
                          });
    }

    // sums += the transpose of narrow x wide
    void add_outer(float* sums, const Matrix<T>& narrow, const T* wide, Matrix<T>& spare) const {
        for (Int row = 0; row < TOKENS; row += PER_WORD)
            for (Int column = 0; column < spare.width; column += LANES)
                store(spare.down + row / PER_WORD * spare.width + column,
                      Operand<T>::interleaved(wide + row * spare.width + column, spare.width));
        multiply<T>(sums, {narrow.down, 1, rank}, spare.down, rank, spare.width, TOKENS / PER_WORD, true);
    }
};

// narrow = scale * x x down', and output += narrow x up' unless it is null
template <class T>
void adapt(const Adapter<T>& adapter, const T* x, T* narrow, T* output, float scale, Int threads) {
    const Sizes sizes = adapter.sizes;
    const Int rank = adapter.rank, words = rank / adapter.PER_WORD;
    Buffer down(sizes.inputs * words), up(sizes.outputs * words);
    adapter.down.transpose(down, rank, adapter.down.row_words);
    adapter.up.transpose(up, sizes.outputs, words);
#pragma omp parallel num_threads(threads)
    {
        Matrix<T> wide(TOKENS, sizes.inputs), thin(TOKENS, rank);
#pragma omp for
        for (Int token = 0; token < sizes.tokens; token += TOKENS) {
            T* own = narrow + token * NARROW;
            adapter.narrow_down(own, adapter.rows(x + token * sizes.inputs, sizes.inputs, wide), down,
                                sizes.inputs, scale);
            if (output)
                multiply<T>(output + token * sizes.outputs, adapter.rows(own, NARROW, thin), up, TOKENS,
                            sizes.outputs, words, true);
        }
    }
}

// Adds to d_x unless it is null, and to d_down and d_up in an order that doesn't depend on timing.
template <class T>
void adapt_back(const Adapter<T>& adapter, const T* x, const T* narrow, const T* d_output, T* d_narrows,
                T* d_x, float* d_down, float* d_up, float scale, Int threads) {
    const Sizes sizes = adapter.sizes;
    const Int rank = adapter.rank, tiles = sizes.tokens / TOKENS, parts = std::min(threads, (tiles + 1) / 2);
#pragma omp parallel for ordered num_threads(threads)
    for (Int part = 0; part < parts; part++) {
        Matrix<T> inputs(TOKENS, sizes.inputs), outputs(TOKENS, sizes.outputs), thin(TOKENS, rank);
        Buffer down_sums(rank * sizes.inputs), up_sums(rank * sizes.outputs);
        for (Int token = tiles * part / parts * TOKENS; token < tiles * (part + 1) / parts * TOKENS;
             token += TOKENS) {
            const T* gradients = d_output + token * sizes.outputs;
            T* d_narrow = d_narrows + token * NARROW;
            adapter.take(narrow + token * NARROW, NARROW, thin);
            adapter.add_outer(up_sums, thin, gradients, outputs);
            adapter.narrow_down(d_narrow, adapter.rows(gradients, sizes.outputs, outputs), adapter.up.down,
                                sizes.outputs, scale);
            adapter.take(d_narrow, NARROW, thin);
            adapter.add_outer(down_sums, thin, x + token * sizes.inputs, inputs);
            const Left left{thin.along, thin.row_words, 1};
            if (d_x)
                multiply<T>(d_x + token * sizes.inputs, left, adapter.down.down, TOKENS, sizes.inputs,
                            thin.row_words, true);
        }
#pragma omp ordered
        {
            for (Int at = 0; at < sizes.rank * sizes.inputs; at += LANES)
                store(d_down + at, load(d_down + at) + load(down_sums + at));
            for (Int output = 0; output < sizes.outputs; output += LANES)
                in_vectors(sizes.rank, EACH(i, n) {
                    Floats square[LANES];
                    for (Int r = 0; r < LANES; r++)
                        square[r] = load(up_sums + (i + r) * sizes.outputs + output);
                    mirror(square);
                    float* to = d_up + output * sizes.rank + i;
                    for (Int r = 0; r < LANES; r++, to += sizes.rank) store(to, load(to, n) + square[r], n);
                });
        }
    }
}

extern "C" {

// Tokens are a multiple of TOKENS, and inputs and outputs of 64.
void adapt(void* x, float* down, float* up, void* narrow, void* output, Int tokens, Int inputs, Int outputs,
           Int rank, double scale, Int bf16, Int threads) {
    const Sizes sizes{tokens, inputs, outputs, rank};
    TYPED(T, bf16, adapt(Adapter<T>(sizes, down, up), (T*)x, (T*)narrow, (T*)output, scale, threads));
}

void adapt_back(void* x, float* down, float* up, void* narrow, void* d_output, void* d_narrow, void* d_x,
                float* d_down, float* d_up, Int tokens, Int inputs, Int outputs, Int rank, double scale,
                Int bf16, Int threads) {
    const Sizes sizes{tokens, inputs, outputs, rank};
    TYPED(T, bf16,
          adapt_back(Adapter<T>(sizes, down, up), (T*)x, (T*)narrow, (T*)d_output, (T*)d_narrow, (T*)d_x,
                     d_down, d_up, scale, threads));
}
}
