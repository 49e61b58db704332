// A frozen layer's product, with its adapter's update added before anything is rounded or stored.
#include "products.h"

constexpr Int TALL = LANES == 16 ? 6 : 4;  // rows in a tile that fills the registers

// COLUMNS columns of a weight, or of its transpose, as a right operand.
template <class T>
struct Panel {
    const Int depth, padded = round_up(depth, LANES), words = padded / Operand<T>::PER_WORD;
    const bool transposed;
    Matrix<T> matrix{transposed ? COLUMNS : padded, transposed ? padded : COLUMNS};

    template <class Weight>
    const float* take(const Weight* weight, Int columns, Int first) {
        if (transposed) {
            matrix.gather(COLUMNS, COLUMNS, depth, [&](Int row) { return weight + (first + row) * depth; });
            matrix.transpose(matrix.down, COLUMNS, words);
        } else
            matrix.gather(padded, depth, COLUMNS, [&](Int row) { return weight + row * columns + first; });
        return matrix.down;
    }
};

template <class T>
void frozen(const T* x, const T* weight, const T* narrow, const float* adapter, T* output, Int tokens, Int depth,
            Int columns, Int rank, bool transposed, Int threads) {
    constexpr Int PER_WORD = Operand<T>::PER_WORD;
    const Int pairs = columns / COLUMNS * tokens / 2;  // of tokens, in each panel: the threads share these out
#pragma omp parallel for num_threads(threads)
    for (Int part = 0; part < threads; part++) {
        Panel<T> wide{.depth = depth, .transposed = transposed}, thin{.depth = rank, .transposed = transposed};
        const Int stop = pairs * (part + 1) / threads * 2;
        for (Int at = pairs * part / threads * 2; at < stop; at = (at / tokens + 1) * tokens) {
            const Int column = at / tokens * COLUMNS, first = at % tokens, end = std::min(tokens, first + stop - at);
            const Term terms[] = {
                {{(const float*)x, depth / PER_WORD, 1}, wide.take(weight, columns, column), wide.words},
                {{(const float*)narrow, NARROW / PER_WORD, 1}, thin.take(adapter, columns, column), thin.words},
            };
            auto finish = [&](Int row, Int at, Floats sum) { store(output + row * columns + column + at, sum); };
            const Int middle = end - (end - first) % TALL;
            in_tiles<T, TALL>(terms, first, middle, COLUMNS, finish);
            in_tiles<T, 2>(terms, middle, end, COLUMNS, finish);
        }
    }
}

extern "C" {

// output = x x weight + narrow x adapter, or with the transposes of both weights. A rank of 0 leaves out the
// second. bf16 needs the processor's own instructions for it.
void frozen(void* x, void* weight, void* narrow, float* adapter, void* output, Int tokens, Int depth, Int columns,
            Int rank, Int transposed, Int bf16, Int threads) {
    TYPED(T, bf16, frozen((T*)x, (T*)weight, (T*)narrow, adapter, (T*)output, tokens, depth, columns, rank,
                          transposed, threads))
}

// Whether that is faster than oneDNN: where bf16 has vector instructions, and no matrix unit.
Int frozen_is_faster() {
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
    return 1;
#else
    return 0;
#endif
}
}
