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
    return [tf.io.getWeightSpecs(manifest), own(Buffer.concat(shards.map((buffer) => Buffer.from(buffer))))];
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

const jobs = {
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
