# Holds each row that work.c prints to its row in the manual, which is the first file. A row there
# may stand for several operations, and for a descriptor given or not. "≤" makes a cell a bound.

function fits(measured, stated,    ours, theirs, at, is_bound) {
  is_bound = sub(/^≤ /, "", stated)
  if (!is_bound) return measured == stated
  split(stated, theirs, /[+,]/)
  for (at = split(measured, ours, /[+,]/); at > 0; at--)
    if (ours[at] + 0 > theirs[at] + 0) return 0
  return 1
}

BEGIN { FS = " *[|] *" }

NR == FNR {
  for (at = split($4, operations, ", "); at > 0; at--) {
    if ($3 != "no") manual[$2, "yes", operations[at]] = $0
    if ($3 != "yes") manual[$2, "no", operations[at]] = $0
  }
  next
}

{
  split(manual[$2, $3, $4], cells)
  for (column = 5; column <= 8 && fits($column, cells[column]); column++) continue
  if (column > 8) next
  print "measured: " $0 "\nstated:   " manual[$2, $3, $4]
  failed = 1
}

END { exit failed }
