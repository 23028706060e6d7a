import { isUtf8 } from "node:buffer";

/** Text where it can be, so that a fixture can be read. */
export type Bytes = string | { hex: string };

export function fromBytes(bytes: Uint8Array): Bytes {
  return isUtf8(bytes) ? Buffer.from(bytes).toString() : { hex: Buffer.from(bytes).toString("hex") };
}

export function toBytes(bytes: Bytes) {
  return typeof bytes === "string" ? Buffer.from(bytes) : Buffer.from(bytes.hex, "hex");
}
