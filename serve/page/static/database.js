// The browser's IndexedDB, which holds `chats` (see tree.js) and the `files` that messages refer to.

let opened;

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("hybrid", 1);
    request.onupgradeneeded = () => {
      for (const name of ["chats", "files"]) request.result.createObjectStore(name, { keyPath: "id" });
    };
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

// Runs `work` in a transaction, and gives the result of the request that it returns once all is stored.
async function transact(name, mode, work) {
  const transaction = (await (opened ??= open())).transaction(name, mode);
  const request = work(transaction.objectStore(name));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const all = (name) => transact(name, "readonly", (store) => store.getAll());
export const keys = (name) => transact(name, "readonly", (store) => store.getAllKeys());
export const get = (name, id) => transact(name, "readonly", (store) => store.get(id));
export const put = (name, value) => transact(name, "readwrite", (store) => store.put(value));
export const remove = (name, id) => transact(name, "readwrite", (store) => store.delete(id));

// Replaces a value by `change(value)`, unless that is undefined. No other tab can write in between.
export async function update(name, id, change) {
  let changed;
  await transact(name, "readwrite", (store) => {
    const request = store.get(id);
    request.onsuccess = () => (changed = change(request.result)) && store.put(changed);
    return request;
  });
  return changed;
}
