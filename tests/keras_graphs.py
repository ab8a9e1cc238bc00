"""Keras models that are more than a chain. Each takes its inputs, whose shapes are its parameters' defaults."""

import keras
from keras import layers as L
from keras import ops

SEQUENCES = {"return_sequences": True}
STEPS = (9, 3)


def branches(x=STEPS):
    a, b = L.GRU(4, **SEQUENCES)(x), L.Dense(4, "gelu")(x)
    merged = [kind()([a, b]) for kind in (L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum)]
    return L.Dense(2)(L.Concatenate()(merged))


def static_features(x=STEPS, static=(2,), item=(1,)):
    extra = L.Concatenate()([static, L.Flatten()(L.Embedding(4, 2)(item))])
    y = L.LSTM(4, **SEQUENCES)(L.Concatenate()([x, L.RepeatVector(9)(extra)]))
    return [L.Dense(1, name="z")(y), L.Dense(2, "mish", name="a")(L.Concatenate()([y[:, -1], extra]))]


def encoder_and_decoder(source=(None, 3), target=(None, 2)):
    _, *state = L.LSTM(5, return_state=True)(source)
    y, *state = L.LSTM(5, return_state=True, **SEQUENCES)(target, initial_state=state)
    return {"y": L.Dense(2)(y), "h": state[0]}


def two_way_states(x=STEPS, h=(4,)):
    y, forward, backward = L.Bidirectional(L.GRU(4, return_state=True, **SEQUENCES))(x, initial_state=[h, h * 2])
    a, b = L.Bidirectional(L.LSTM(2, "selu", **SEQUENCES), merge_mode=None)(y)
    return [L.Dot(1)([a, b]), L.Dot(-1, normalize=True)([forward, backward])]


def shared_and_nested(left=STEPS, right=STEPS):
    inner = keras.Input(STEPS)
    frozen = L.Dense(3, trainable=False)(L.BatchNormalization()(inner))
    twin = keras.Model(inner, L.LSTM(4)(L.PReLU(shared_axes=[1])(frozen)))
    return L.Dense(1)(ops.abs(twin(left) - twin(right)))


def cells(x=STEPS):
    y = L.RNN([L.LSTMCell(4), L.GRUCell(3), L.LSTMCell(2)], **SEQUENCES)(x)
    return L.RNN(L.SimpleRNNCell(3), go_backwards=True)(L.Bidirectional(L.RNN(L.GRUCell(2), **SEQUENCES))(y))


def conv_lstm(x=(4, 6, 5, 2)):
    y = L.ConvLSTM2D(3, (3, 2), padding="same", **SEQUENCES)(x)
    return L.ConvLSTM2D(2, 3, strides=2, go_backwards=True)(L.BatchNormalization()(y))


def conv_lstm_1d(x=(None, 2, 7)):
    return L.ConvLSTM1D(3, 3, data_format="channels_first", dilation_rate=2, **SEQUENCES)(x)


def frames_of_images(x=(5, 6, 6, 1)):
    eye = keras.Sequential([L.Conv2D(2, 3), L.BatchNormalization(), L.MaxPooling2D(), L.Flatten()])
    return L.GRU(3)(L.TimeDistributed(eye)(x))


def attention_pooling(x=STEPS):
    y = L.LSTM(4, **SEQUENCES)(x)
    shares = L.Permute([2, 1])(L.RepeatVector(4)(L.Activation("softmax")(L.Flatten()(L.Dense(1, "tanh")(y)))))
    return ops.sum(L.Multiply()([y, shares]), axis=1)


def attention_to_the_last(x=STEPS):
    y, h = L.GRU(4, return_state=True, **SEQUENCES)(x)
    query = L.Reshape((1, 4))(h)
    kinds = (
        L.Attention(use_scale=True),
        L.Attention(score_mode="concat"),
        L.AdditiveAttention(),
        L.MultiHeadAttention(2, 3),
    )
    return L.Concatenate()([*(kind([query, y]) for kind in kinds[:3]), kinds[3](query, y)])


def masked_self_attention(x=STEPS):
    y = L.Dense(4)(L.Masking(0.5)(x))
    y = L.LayerNormalization()(L.Add()([y, L.MultiHeadAttention(2, 3)(y, y, use_causal_mask=True)]))
    z = L.Masking(0.5)(x)
    return [
        L.GlobalAveragePooling1D()(y),
        L.Attention()([z, z]),
        L.MultiHeadAttention(1, 2, dropout=0.1)(*[L.Dense(2)(z)] * 2),
    ]


def masked_merges(x=STEPS, tokens=(9,)):
    a, b = L.Dense(3)(L.Masking(0.5)(x)), L.Embedding(4, 3, mask_zero=True)(tokens)
    return [L.GRU(2)(merge([a, b])) for merge in (L.Add(), L.Multiply(), L.Concatenate())]


def masked_start(x=STEPS, h=(2,)):
    y = L.Masking(0.5)(x)
    told = L.GRU(2, **SEQUENCES)(y, initial_state=h, mask=ops.any(ops.not_equal(x, 0.5), axis=-1))
    return [told, L.GRU(2, **SEQUENCES)(y, initial_state=h), L.SimpleRNN(2, zero_output_for_mask=True, **SEQUENCES)(y)]


def explicit_mask(x=STEPS):
    return L.LSTM(3, go_backwards=True)(L.Conv1D(2, 3, padding="same")(x), mask=ops.any(ops.not_equal(x, 0.5), axis=-1))


def channels_first(x=(3, 16)):
    y = L.MaxPooling1D(data_format="channels_first")(L.Conv1D(4, 3, data_format="channels_first")(x))
    return L.GRU(2)(L.Permute((2, 1))(L.BatchNormalization(axis=1)(y)))


def resampling(x=(None, 3)):
    y = L.AveragePooling1D(3, 2, "same")(L.SeparableConv1D(4, 3, depth_multiplier=2)(L.ZeroPadding1D((2, 1))(x)))
    y = L.UpSampling1D()(L.LSTM(3, **SEQUENCES)(L.DepthwiseConv1D(2, padding="same")(y)))
    return L.Cropping1D((1, 2))(L.Conv1DTranspose(2, 5, 2, "same")(L.Conv1DTranspose(2, 2, 3)(y)))


def flat_window(x=(12,)):
    return L.LSTM(3)(L.Reshape((6, 2))(L.Rescaling(0.5, 1)(x)))


def norms(x=STEPS):
    y = L.UnitNormalization()(L.RMSNormalization()(L.GroupNormalization(2)(L.Dense(4)(x))))
    y = L.Normalization(mean=1.0, variance=2.0, axis=None, invert=True)(L.LayerNormalization(axis=[1, 2])(y))
    return L.EinsumDense("abc,cd->abd", (9, 2), bias_axes="d")(L.ReLU(0.9, 0.1, 0.2)(y))


def activations(x=STEPS):
    from rnnstream.formats.keras.layers import ACTIVATIONS

    y = L.Dense(4)(x) * 3
    return L.Concatenate()([L.Activation(name)(y) for name in ACTIVATIONS if name])


GRAPHS = {name: value for name, value in list(globals().items()) if getattr(value, "__module__", "") == __name__}
