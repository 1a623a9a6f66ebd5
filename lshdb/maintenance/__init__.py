"""Operations on a whole database: check, repair, compact, backup and merge."""
