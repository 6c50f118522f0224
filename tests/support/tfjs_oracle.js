// TensorFlow.js as the reference: node tfjs_oracle.js < jobs.json > results.json
// Arrays travel as {dtype, shape, data}, with data in base64 (for strings, a list of those).
const fs = require("fs");
const path = require("path");
const tf = require("@tensorflow/tfjs-core");
require("@tensorflow/tfjs-backend-cpu");

const toBase64 = (view) => Buffer.from(view.buffer, view.byteOffset, view.byteLength).toString("base64");
const own = (buffer) => new Uint8Array(buffer).buffer;
const fromBase64 = (text) => own(Buffer.from(text, "base64"));

async function exported(tensor) {
  const data = tensor.dtype === "string" ? (await tensor.bytes()).map(toBase64) : toBase64(await tensor.data());
  return { dtype: tensor.dtype, shape: tensor.shape, data };
}

function imported({ dtype, shape, data }) {
  if (dtype === "string") return tf.tensor(data.map((item) => new Uint8Array(fromBase64(item))), shape, dtype);
  const values = new ({ int32: Int32Array, bool: Uint8Array }[dtype] ?? Float32Array)(fromBase64(data));
  if (dtype !== "complex64") return tf.tensor(values, shape, dtype);
  const part = (which) => tf.tensor(values.filter((_, index) => index % 2 === which), shape);
  return tf.complex(part(0), part(1));
}

function artifacts(entry) {
  const root = JSON.parse(fs.readFileSync(entry, "utf8"));
  const shard = (name) => own(fs.readFileSync(path.join(path.dirname(entry), name)));
  return tf.io.getModelArtifactsForJSON(Array.isArray(root) ? { weightsManifest: root } : root, async (manifest) => {
    const shards = manifest.flatMap((group) => group.paths.map(shard));
    // As a list, which is how a browser's loader passes them on.
    return [tf.io.getWeightSpecs(manifest), shards.length ? shards : new ArrayBuffer(0)];
  });
}

async function decoded(model) {
  const tensors = [];
  for (const [name, tensor] of Object.entries(tf.io.decodeWeights(model.weightData, model.weightSpecs))) {
    tensors.push([name, await exported(tensor)]);
  }
  return { tensors, info: tf.io.getModelArtifactsInfoForJSON(model) };
}

function localStorageHandler(name, store) {
  globalThis.window = { localStorage: { setItem: (key, text) => (store[key] = text), getItem: (key) => store[key] } };
  tf.env().set("IS_BROWSER", true);
  const [handler] = tf.io.getSaveHandlers(`localstorage://${name}`);
  tf.env().set("IS_BROWSER", false);
  return handler;
}

function loaded(model) {
  const handler = { load: async () => model };
  if (model.modelTopology?.node) return require("@tensorflow/tfjs-converter").loadGraphModel(handler);
  return require("@tensorflow/tfjs-layers").loadLayersModel(handler);
}

const jobs = {
  // Gives {error}, or with an input {output}. A model without a topology is only decoded.
  async run(entry, input) {
    tf.disposeVariables();
    try {
      const model = await artifacts(entry);
      if (model.modelTopology == null) return tf.io.decodeWeights(model.weightData, model.weightSpecs) && {};
      const network = await loaded(model);
      return input ? { output: await exported(network.predict(imported(input))) } : {};
    } catch (error) {
      return { error: error.message };
    }
  },
  // Saves a layers model with the random weights that TensorFlow.js gives it.
  async make(topology, entry) {
    const model = await loaded({ modelTopology: topology });
    let saved;
    await model.save(tf.io.withSaveHandler(async (made) => (saved = made)));
    const weightsManifest = [{ paths: ["weights.bin"], weights: saved.weightSpecs }];
    fs.mkdirSync(path.dirname(entry), { recursive: true });
    fs.writeFileSync(entry, JSON.stringify({ modelTopology: saved.modelTopology, weightsManifest }));
    fs.writeFileSync(path.join(path.dirname(entry), "weights.bin"), Buffer.from(saved.weightData));
    return {};
  },
  decode: async (entry) => decoded(await artifacts(entry)),
  async encode(tensors, group) {
    const named = tensors.map(([name, array]) => ({ name, tensor: imported(array) }));
    const { data, specs } = await tf.io.encodeWeights(named, group ?? undefined);
    return { data: toBase64(new Uint8Array(data)), specs };
  },
  async store(entry, name) {
    const store = {};
    await localStorageHandler(name, store).save(await artifacts(entry));
    return store;
  },
  restore: async (store, name) => decoded(await localStorageHandler(name, store).load()),
};

(async () => {
  await tf.setBackend("cpu");
  const results = [];
  for (const [job, ...args] of JSON.parse(fs.readFileSync(0, "utf8"))) results.push(await jobs[job](...args));
  process.stdout.write(JSON.stringify(results));
})();
