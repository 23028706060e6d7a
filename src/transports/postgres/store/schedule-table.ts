/** A released migration never changes. */
export function scheduleTable(schema: string): string {
  return `
CREATE TABLE ${schema}.schedules (
  namespace text,
  name text,
  cron text NOT NULL,
  timezone text NOT NULL,
  next_at timestamptz NOT NULL,
  last_at timestamptz,
  version text NOT NULL,
  PRIMARY KEY (namespace, name)
);
`;
}
