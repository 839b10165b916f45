// JSON whose numbers stay as they were written. JavaScript would round an account number of 19 digits.

export function parse(text) {
  return JSON.parse(text, (_key, value, context) =>
    typeof value === "number" && context && String(value) !== context.source ? JSON.rawJSON(context.source) : value,
  );
}

export const pretty = (value) => JSON.stringify(value, null, 2);

export const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);

export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON?.(value);

export const pick = (object, wanted) =>
  Object.fromEntries(Object.entries(isObject(object) ? object : {}).filter(([key, value]) => wanted(key, value)));
