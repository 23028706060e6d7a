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

export function millisecondsLiteral(ms: number): string {
  return `interval '${Math.ceil(ms)} milliseconds'`;
}
