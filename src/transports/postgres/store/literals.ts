/**
 * For statements that cannot have parameters. Hexadecimal digits are all that reaches the SQL, whatever the value and
 * whatever the session's settings.
 */
export function bytesLiteral(value: string | undefined): string {
  return value === undefined ? "NULL::bytea" : `decode('${Buffer.from(value).toString("hex")}', 'hex')`;
}

export function textLiteral(value: string | undefined): string {
  return `convert_from(${bytesLiteral(value)}, 'UTF8')`;
}

/** For a short text with no U+0000. The server has no function to look up and call, as it has for `textLiteral`. */
export function nameLiteral(value: string): string {
  return `E'${Buffer.from(value).toString("hex").replace(/../g, "\\x$&")}'`;
}

export function namesLiteral(values: readonly string[]): string {
  return `ARRAY[${values.map(nameLiteral)}]::text[]`;
}

/** One constant, however many there are, or each count would be another entry in pg_stat_statements. */
export function keysLiteral(keys: readonly (string | undefined)[]): string {
  const digits = keys.map((key) => (key === undefined ? "NULL" : `"${Buffer.from(key).toString("hex")}"`));
  return `ARRAY(SELECT decode(unnest('{${digits}}'::text[]), 'hex'))`;
}

export function numbersLiteral(numbers: readonly string[]): string {
  return `'{${numbers.map(BigInt)}}'::bigint[]`;
}

export function millisecondsLiteral(ms: number): string {
  return `interval '${Math.ceil(ms)} milliseconds'`;
}
